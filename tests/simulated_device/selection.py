"""Which tests a run takes, by the value of `--simulated-device`."""


def is_chosen(item, extent):
    if extent is None:
        return item.get_closest_marker("simulated_only") is None
    return "device" in item.fixturenames and not item.get_closest_marker("not_simulated")
