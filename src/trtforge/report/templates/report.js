// A phone starts with the answers and the tables alone.
if (matchMedia("(max-width: 700px)").matches) {
  for (const part of document.querySelectorAll(".roomy")) part.open = false;
}

function unfold(hash) {
  const target = document.getElementById(decodeURIComponent(hash.slice(1)));
  if (target?.matches("details")) target.open = true;
}
unfold(location.hash);
for (const link of document.links) link.addEventListener("click", () => unfold(link.hash));

// The second pinned column stays where the first one ends.
const pinning = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    target.closest("table").style.setProperty("--first-column", `${target.getBoundingClientRect().width}px`);
  }
});
for (const cell of document.querySelectorAll(".pinned th:first-child")) pinning.observe(cell);

// Headings stick to the window's top. In a table that scrolls sideways CSS cannot do that.
function keepHeadings() {
  for (const frame of document.querySelectorAll(".scroll")) {
    const table = frame.firstElementChild;
    const fits = frame.classList.toggle("fits", table.offsetWidth <= frame.clientWidth);
    const { top, height } = table.getBoundingClientRect();
    const shift = Math.max(0, Math.min(-top, height - table.tHead.offsetHeight));
    table.tHead.style.transform = fits ? "" : `translateY(${shift}px)`;
  }
}
keepHeadings();
for (const event of ["scroll", "resize", "toggle"]) addEventListener(event, keepHeadings, true);

// A click on a picture enlarges its figure. Any click, or Escape, closes that again.
const dialog = document.querySelector("dialog");
for (const button of document.querySelectorAll(".zoom")) {
  button.addEventListener("click", () => {
    dialog.lastElementChild.replaceChildren(button.closest("figure").cloneNode(true));
    dialog.showModal();
  });
}
dialog.addEventListener("click", () => dialog.close());

const charts = [...document.querySelectorAll(".chart")].map(
  (element) => [element, JSON.parse(element.querySelector("script").textContent)],
);

function draw() {
  const font = { color: getComputedStyle(document.body).color, family: "system-ui, sans-serif" };
  // Dragging zooms, which under a finger would keep the page from scrolling.
  const dragmode = matchMedia("(any-pointer: coarse)").matches ? false : "zoom";
  for (const [element, figure] of charts) {
    if (element.closest("details").open) {
      Plotly.react(element, figure.data, { ...figure.layout, font, dragmode }, { responsive: true, displayModeBar: false });
    }
  }
}
draw();
for (const [element] of charts) element.closest("details").ontoggle = draw;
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
