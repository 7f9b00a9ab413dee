"""What the tests and the demo run against: real programs, small models and a simulated GPU."""
