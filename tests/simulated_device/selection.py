"""Which tests a run takes, by the value of `--simulated-device`."""

from tests.simulated_device.device import NAME


def is_chosen(item, extent):
    if extent is None:
        return not item.get_closest_marker("simulated_only")
    is_on_it = hasattr(item, "callspec") and item.callspec.params.get("device") == NAME
    return is_on_it and not item.get_closest_marker("not_simulated")
