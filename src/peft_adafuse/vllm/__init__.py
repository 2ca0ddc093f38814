"""The plug-in that serves an adapter on vLLM, as `--load-format adafuse`."""

import logging


def register() -> None:
    """vLLM calls this in each of its processes, whatever its options. So it only adds a name, and never raises."""
    try:
        from vllm.model_executor.model_loader import register_model_loader

        from .loader import AdaFuseLoader

        register_model_loader("adafuse")(AdaFuseLoader)
    except Exception as error:
        message = "`--load-format adafuse` is unavailable: this vLLM's model loaders differ from the tested ones (%r)."
        logging.getLogger(__name__).warning(message, error)
