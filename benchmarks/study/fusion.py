"""One bottleneck adapter for each domain, joined by AdapterFusion and by a router."""

from typing import Any

from peft import PeftModel

from peft_adafuse import Fuse, add_fusion, fit_router

from .controls import own_experts
from .corpus import packed
from .lab import Lab, Losses, train
from .scratch import Recipe, fresh


def compare(lab: Lab) -> dict[str, Losses]:
    domains, folder = lab.corpus.domains, lab.folder / "task adapters"
    names = [str(index) for index in range(len(domains))]

    def train_adapters() -> None:
        model = fresh(lab, Recipe("pfeiffer", 128), num_experts=len(domains))
        train(model, lab.corpus.rows("domain"), 0, around=lambda rows: own_experts(model, domains, rows, each=1))
        model.save_pretrained(folder)

    def adapters() -> Any:
        return PeftModel.from_pretrained(lab.base(), folder)

    def routed() -> Losses:
        examples = {name: list(packed(lab.corpus.rows("fit", own))) for name, own in zip(names, domains, strict=True)}
        fit_router(model := adapters(), examples, route_by="token")
        return lab.score(model)

    def fused() -> Losses:
        add_fusion(model := adapters(), names)
        train(model, lab.corpus.rows("router"), seed=0)
        return lab.score(model, experts=lambda _: Fuse(*names))

    lab.run({"train task adapters": train_adapters})
    return lab.run(
        {
            "The right adapter, pinned": lambda: lab.score(
                adapters(), experts=lambda row: str(domains.index(row.domain))
            ),
            "The adapters' average": lambda: lab.score(
                adapters(), experts=lambda _: dict.fromkeys(names, 1 / len(names))
            ),
            "The adapters under a fitted router": routed,
            "The adapters under a fusion": fused,
        }
    )
