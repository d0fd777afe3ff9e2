from benchmarks.tables import filled, pages, plots
from benchmarks.tables.stored import ROOT

for page in pages():
    page.write_text(filled(page.read_text()))
for path, draw in plots.PLOTS.items():
    (ROOT / path).write_text(plots.svg(draw))
