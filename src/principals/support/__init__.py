"""What every layer needs and none is about: devices, files, messages and options."""
