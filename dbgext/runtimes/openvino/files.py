"""Patterns for the names of OpenVINO's libraries."""

CORE = r"libopenvino\.so"
CPU_PLUGIN = r"libopenvino_intel_cpu_plugin\.so"
