"""The trainer mixin."""


class AdaFuseTrainerMixin:
    """A base class that a trainer may list, and that changes nothing.

    Every `Trainer` whose model has an AdaFuse adapter, TRL's too, gets the balance loss, the routing metrics and the
    `experts` column by itself.
    """
