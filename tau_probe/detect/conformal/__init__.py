"""Conformal methods: p-values, prediction sets, and tests on a pool or a stream."""
