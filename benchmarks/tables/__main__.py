from benchmarks.tables import filled, pages

for page in pages():
    page.write_text(filled(page.read_text()))
