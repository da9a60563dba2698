"""What the tests share: cases, the devices that they run on, and the oracle."""
