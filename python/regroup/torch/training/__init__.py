"""`Training`: the step as a transaction, and the checks that a script can survive a fault."""
