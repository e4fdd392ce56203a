"""The JSON records that stages leave for each other, and that bundles and reports hold."""
