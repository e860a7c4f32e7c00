"""The measurements behind `tightkv eval`. The command is the stable interface, not this package."""
