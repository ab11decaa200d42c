"""Settings for property-based tests whose examples are slow."""

from hypothesis import Phase, settings


def scaled(examples):
    """A few examples in CI, and as many more as the profile in use asks for."""
    # Shrinking would compile hundreds of times.
    count = max(examples * settings().max_examples // 50, 1)
    return settings(max_examples=count, phases=[Phase.explicit, Phase.generate])
