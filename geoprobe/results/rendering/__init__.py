"""What the views of all kinds share: tables, the terminal, pages, figures, CSV and LaTeX."""
