"""The compilation and the cost analysis behind `horizonlm plan`."""
