"""Measures, draws and checks the main tables and plots of docs/performance.md."""
