"""The report as one HTML file that loads nothing else. page.html lays it out.

May import: common, datasets, report.
"""
