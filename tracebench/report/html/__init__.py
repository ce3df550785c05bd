"""The HTML report. The viewer reuses its templates, stylesheet and charts."""
