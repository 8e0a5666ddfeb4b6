// Draws the charts and works the tables. Text from the model reaches the document through textContent alone.
"use strict";

const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const pause = () => new Promise((resolve) => setTimeout(resolve));

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

async function unpacked(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const contents = unpacked("contents").then(JSON.parse);
const library = unpacked("plotly").then((source) => document.head.append(element("script", "", source)));

// Charts

const figures = new Map();
const widths = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    if (contentRect.width && Math.abs(contentRect.width - target.layout.width) > 1) draw(target);
  }
});

function themed(figure) {
  const style = getComputedStyle(root);
  const resolved = (value) => (Array.isArray(value) ? value.map(resolved) : style.getPropertyValue(value).trim());
  return JSON.parse(JSON.stringify(figure), (key, value) => (/(color|family)$/.test(key) ? resolved(value) : value));
}

async function draw(plot) {
  await library;
  if (!figures.has(plot)) return;
  const { data, layout } = themed(figures.get(plot));
  const size = { width: plot.clientWidth, height: plot.clientHeight };
  const dragmode = !matchMedia("(any-pointer: coarse)").matches && "zoom"; // a finger on a chart scrolls the page
  await Plotly.react(plot, data, { ...layout, ...size, dragmode }, { displayModeBar: false, showTips: false });
  plot.removeAllListeners("plotly_click");
  plot.on("plotly_click", ({ points }) => points[0].customdata && reveal(points[0].customdata));
  widths.observe(plot);
}

function erase(plot) {
  figures.delete(plot);
  widths.unobserve(plot);
  window.Plotly?.purge(plot);
}

async function drawAll() {
  for (const plot of figures.keys()) {
    await draw(plot);
    await pause();
  }
}

// Tables

const drawers = new Map();

function figure({ title, caption, figure }) {
  const plot = element("div", "plot");
  figures.set(plot, figure);
  return element("figure", "", element("figcaption", "", element("h3", "", title), element("p", "", caption)), plot);
}

function drawerOf(row, { facts, entries, charts }) {
  const fact = ([label, text]) => element("div", "", element("dt", "", label), element("dd", "", text));
  const entry = (texts) => element("li", "", ...texts.map((text) => element("span", "", text)));
  const body = element("div", "", row.querySelector("template")?.content.cloneNode(true) ?? "");
  if (charts.length) body.append(element("div", "charts", ...charts.map(figure)));
  if (facts.length) body.append(element("dl", "facts", ...facts.map(fact)));
  if (entries.length) body.append(element("ul", "", ...entries.map(entry)));
  const cell = element("td", "", body);
  cell.colSpan = row.cells.length;
  return element("tr", "drawer", cell);
}

async function setOpen(row, open) {
  const held = (await contents)[row.dataset.drawer];
  if (open === drawers.has(row)) return;
  row.setAttribute("aria-expanded", open);
  if (open) {
    drawers.set(row, drawerOf(row, held));
    row.after(drawers.get(row));
    all(".plot", drawers.get(row)).forEach(draw);
  } else {
    all(".plot", drawers.get(row)).forEach(erase);
    drawers.get(row).remove();
    drawers.delete(row);
  }
}

async function reveal(id) {
  const row = document.getElementById(id);
  const filter = row.closest(".table").querySelector("input");
  if (row.hidden) {
    filter.value = "";
    filter.dispatchEvent(new Event("input"));
  }
  if (row.dataset.drawer) await setOpen(row, true);
  row.scrollIntoView({ block: "start" });
  row.closest("section").scrollIntoView();
  row.focus({ preventScroll: true });
}

// A click sorts one way, the next the other way, and the third restores the order. Empty cells go last.
function sortBy(head, rows) {
  const numeric = head.classList.contains("number");
  const turns = numeric && !head.classList.contains("rising") ? ["descending", "ascending"] : ["ascending", "descending"];
  const order = turns[turns.indexOf(head.getAttribute("aria-sort")) + 1];
  all("th", head.parentElement).forEach((other) => other.removeAttribute("aria-sort"));
  const collator = new Intl.Collator("en", { numeric: true });
  const keyOf = (cell) => (numeric ? cell.dataset.key : cell.textContent) || undefined;
  const keyed = rows.map((row) => [keyOf(row.cells[head.cellIndex]), row]);
  if (order) {
    head.setAttribute("aria-sort", order);
    const compare = (a, b) => (order === "ascending" ? 1 : -1) * (numeric ? a - b : collator.compare(a, b));
    keyed.sort(([a], [b]) => (a === undefined || b === undefined ? !a - !b : compare(a, b)));
  }
  const body = rows[0].parentElement;
  for (const [, row] of keyed) body.append(row, ...(drawers.has(row) ? [drawers.get(row)] : []));
}

function setUpTable(table) {
  const rows = all("tbody tr", table);
  for (const head of all("th", table)) head.addEventListener("click", () => sortBy(head, rows));
  for (const row of rows.filter((row) => row.dataset.drawer)) {
    const toggle = async () => {
      await setOpen(row, !drawers.has(row));
      for (const part of drawers.has(row) ? [drawers.get(row), row] : []) part.scrollIntoView({ block: "nearest" });
    };
    row.addEventListener("click", () => {
      if (getSelection().isCollapsed || !row.contains(getSelection().anchorNode)) toggle(); // else a name is being selected
    });
    row.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      toggle();
    });
  }
  const input = table.querySelector("input");
  if (!input) return;
  const texts = rows.map((row) => [...[...row.cells].map((cell) => cell.textContent), row.dataset.words].join(" ").toLowerCase());
  const filter = () => {
    const words = input.value.toLowerCase().split(/\s+/);
    rows.forEach((row, index) => {
      row.hidden = !words.every((word) => texts[index].includes(word));
      if (drawers.has(row)) drawers.get(row).hidden = row.hidden;
    });
    table.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  input.addEventListener("input", filter);
  filter();
}

// The page

async function copy(button) {
  const text = button.closest(".snippet").querySelector("pre");
  getSelection().selectAllChildren(text);
  let copied = true;
  try {
    await navigator.clipboard.writeText(text.textContent);
  } catch {
    copied = document.execCommand("copy"); // a notebook's frame has no clipboard API
  }
  button.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function setDark(dark) {
  root.classList.toggle("dark", dark);
  drawAll();
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("button, nav a");
  if (target?.id === "theme") setDark(!root.classList.contains("dark"));
  else if (target?.matches(".copy")) copy(target);
  else if (target?.dataset.open) reveal(target.dataset.open);
  else if (target?.hash && location.protocol === "about:") {
    event.preventDefault(); // in a notebook's frame, the link would load the notebook
    document.querySelector(target.hash).scrollIntoView();
    document.querySelector(target.hash).focus({ preventScroll: true });
  }
});

const preference = matchMedia("(prefers-color-scheme: dark)");
preference.addEventListener("change", () => setDark(preference.matches));
root.classList.toggle("dark", preference.matches);
all(".table").forEach(setUpTable);
contents.then(async (held) => {
  for (const plot of all("[data-figure]")) figures.set(plot, held[plot.dataset.figure]);
  await drawAll();
  root.dataset.drawn = "";
});
