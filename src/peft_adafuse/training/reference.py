"""The frozen adapter that DPO, KTO, GRPO and RLOO compare the policy with."""

import copy

import torch
from peft import PeftModel

from ..tuner.state import find_state

REFERENCE = "ref"


@torch.no_grad()
def copy_to_reference(model: PeftModel, adapter: str) -> None:
    """Make the adapter `"ref"` equal to `adapter`.

    TRL copies the parameters of `"default"`, and may then round the originals. That leaves out all that we keep in
    buffers: quantized experts, DoRA's gains, biases and edits.
    """
    state = find_state(model)
    config = copy.deepcopy(state.config(adapter))
    config.route_by = "token"  # it only runs forward passes
    if REFERENCE in model.peft_config and adapter != "default":
        model.delete_adapter(REFERENCE)
    if REFERENCE not in model.peft_config:
        trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        model.add_adapter(REFERENCE, config)
        for parameter, trains in trainable:
            parameter.requires_grad_(trains)
    model.peft_config[REFERENCE] = config
    config._lock()

    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, tensor in tensors.items():
        before, found, after = f"{name}.".rpartition(f".{REFERENCE}.")
        if found:
            tensor.data = tensors[f"{before}.{adapter}.{after}"[:-1]].data.clone()
