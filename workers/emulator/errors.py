"""What the emulator raises inside itself."""


class NotEmulated(Exception):
    """The kernel uses something that the emulator does not have."""


class Violation(Exception):
    """A thread breaks a rule of the hardware. The scheduler adds where, and makes it a fault."""
