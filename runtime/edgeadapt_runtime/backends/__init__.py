"""Inference backends behind one interface, and the selection of the fastest one."""
