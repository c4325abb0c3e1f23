"""Settings, presets and dataset descriptions."""
