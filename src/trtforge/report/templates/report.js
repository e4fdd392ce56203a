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

// Numbers sort as numbers, and empty cells go last in both directions.
function compare(a, b, sign) {
  if (!a || !b) return !a - !b;
  const [x, y] = [a, b].map((text) => parseFloat(text.replaceAll(",", "")));
  return sign * (Number.isNaN(x - y) ? a.localeCompare(b, "en", { numeric: true }) : x - y);
}

for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const text = (row) => row.cells[heading.cellIndex].textContent;
    body.append(...[...body.rows].sort((a, b) => compare(text(a), text(b), sign)));
  });
}
