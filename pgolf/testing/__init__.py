"""For the tests of plug-ins."""
