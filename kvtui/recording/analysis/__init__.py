"""Tables and plots of what a recording's heads picked. docs/analysis.md defines each statistic."""
