"""What the commands share with each other and with the tests."""
