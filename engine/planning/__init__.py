"""From a model's spec, the hardware and the settings to a Plan and its predicted speed."""
