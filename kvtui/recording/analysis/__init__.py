"""Tables and plots of what a recording's heads picked. docs/recordings.md defines each statistic."""
