// The page reads well without this script, which some bug trackers will not run.

// A click on a column's heading sorts by it: numbers largest first, text from A. A second click reverses.
function sortBy(heading) {
  const table = heading.closest("table");
  const cells = [...table.tBodies[0].rows].map((row) => row.cells[heading.cellIndex]);
  const numberIn = (cell) => Number(cell.dataset.value ?? cell.textContent.replace(/[,%]/g, ""));
  const isNumeric = cells.every((cell) => !Number.isNaN(numberIn(cell)));
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : !isNumeric;
  const collator = new Intl.Collator(undefined, { numeric: true });
  const order = isNumeric
    ? (a, b) => numberIn(a) - numberIn(b) || 0
    : (a, b) => collator.compare(a.textContent, b.textContent);
  cells.sort((a, b) => (ascending ? order(a, b) : order(b, a)));
  table.tBodies[0].replaceChildren();
  table.tBodies[0].append(...cells.map((cell) => cell.parentElement));
  for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

for (const heading of document.querySelectorAll(".listing th")) {
  heading.addEventListener("click", () => sortBy(heading));
}

for (const filter of document.querySelectorAll(".listing input")) {
  filter.hidden = false;
  filter.addEventListener("input", () => {
    const words = filter.value.toLowerCase().split(" ");
    for (const row of filter.parentElement.querySelector("tbody").rows) {
      const text = row.textContent.toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
  });
}

// In a long tree, start at the first wrong operator.
for (const tree of document.querySelectorAll(".tree .scroll")) {
  const open = [...tree.querySelectorAll("details[open]")].pop();
  if (open) tree.scrollTop = open.offsetTop - tree.clientHeight / 3;
}
