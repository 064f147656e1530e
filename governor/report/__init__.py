"""Telling people what governor does and has done."""
