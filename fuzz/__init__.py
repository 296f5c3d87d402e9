"""Campaigns that find TVM faults, and their grouping, reduction and reports."""
