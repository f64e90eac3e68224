"""Questions about a step that are answered without training: will it fit, and at what cost in time."""
