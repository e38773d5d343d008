"""The compiled step: first its description and memory, and then the same on a device."""
