"""Reading an account back from its objects, to restore it or to prove that it can be."""
