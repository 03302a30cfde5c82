"""The linear family: PAC or FSOL on tables and sparse rows. docs/online.md describes it."""
