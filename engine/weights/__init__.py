"""Where weights come from, where they lie, and how they reach the device."""
