// A click on a column's heading sorts by it: numbers largest first, text from A. A second click reverses.
for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const table = heading.closest("table");
    const cells = [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
    const isNumeric = "value" in cells[0].dataset;
    const before = heading.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : !isNumeric;
    const collator = new Intl.Collator(undefined, { numeric: true });
    const order = isNumeric
      ? (a, b) => a.dataset.value - b.dataset.value || 0
      : (a, b) => collator.compare(a.textContent, b.textContent);
    cells.sort((a, b) => (ascending ? order(a, b) : order(b, a)));
    table.tBodies[0].append(...cells.map((cell) => cell.parentElement));
    for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  });
}
