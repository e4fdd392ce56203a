const charts = [...document.querySelectorAll(".chart")].map(
  (element) => [element, JSON.parse(element.querySelector("script").textContent)],
);

function draw() {
  const font = { color: getComputedStyle(document.body).color, family: "system-ui, sans-serif" };
  for (const [element, figure] of charts) {
    Plotly.react(element, figure.data, { ...figure.layout, font }, { responsive: true, displayModeBar: false });
  }
}
draw();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);

// Figures sort by their unrounded values. Words come after them, and empty cells last.
function compare(a, b, sign) {
  const [x, y] = [a, b].map((cell) => cell.dataset.value);
  if (x && y) return sign * (x - y);
  if (x || y) return !x - !y;
  if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent;
  return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const cell = (row) => row.cells[heading.cellIndex];
    body.append(...[...body.rows].sort((a, b) => compare(cell(a), cell(b), sign)));
  });
}
