"""Compare the arms of graded runs.

`build.build_report` is the entry point. It creates an `analysis.Analysis`, which groups the grades (`series`),
aggregates them (`samples`) and tests the differences (`statistics`). `result` defines the report.
"""
