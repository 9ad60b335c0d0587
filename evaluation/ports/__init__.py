"""Ports as people really make them, each healthy and with faults."""
