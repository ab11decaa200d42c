"use strict";

// Names come from a model, so they reach the page only as text nodes.
const { report, boxes, folded, whole, insides, sources } = JSON.parse(document.getElementById("data").textContent);
const OUTSIDE = { width: 220, height: 38, column: 270, row: 80, letters: 33 };
const INSIDE = { width: 130, height: 32, column: 150, row: 48, letters: 22 };
const MARGIN = 40;
const sketches = report.sketches;
const profiled = sketches.filter((sketch) => sketch.measured_seconds > 0);
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const titles = [...new Set(sketches.map((sketch) => sketch.title))];
const colour = (sketch) => `hsl(${(titles.indexOf(sketch.title) * 137.5 + 210) % 360} 70% 85%)`;
const shorten = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);
const cut = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const time = (seconds) => (seconds < 1e-3 ? `${(seconds * 1e6).toFixed(1)} µs` : `${(seconds * 1e3).toFixed(2)} ms`);
const size = (bytes) => (bytes < 2 ** 20 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const heading = (text) => html("h2", {}, text);
const row = (cells, attributes = {}) => html("tr", attributes, cells.map((cell) => html("td", {}, cell)));
const table = (heads, rows) => html("table", {}, html("tr", {}, heads.map((head) => html("th", {}, head))), rows);
const facts = (pairs) => table([], pairs.map(([name, value]) => html("tr", {}, html("th", {}, name), html("td", {}, value))));
const centre = ([column, line], scale) =>
  [MARGIN + scale.width / 2 + column * scale.column, MARGIN + scale.height / 2 + line * scale.row];
const secondsOf = (sketch) => sketch.measured_seconds ?? sketch.estimated_seconds;
const boxOf = (name) => boxes.findIndex((box) => box.role === "kernel" && box.name === name);
const drawing = () => (byId("fold").checked ? folded : whole);
const repeatsOf = (number) =>
  boxes.flatMap((_, other) => (drawing().stand_ins[other] === drawing().stand_ins[number] ? [other] : []));

let elements = new Map();
let chosenBoxes = [];

function mark(chosen) {
  chosenBoxes = chosen;
  const drawn = chosen.map((number) => drawing().stand_ins[number]);
  for (const [number, element] of elements) element.classList.toggle("chosen", drawn.includes(number));
}

function show(chosen, ...content) {
  mark(chosen);
  byId("details").replaceChildren(...content.flat());
  byId("details").scrollTop = 0;
}

function reasons(edges) {
  return table(
    ["Tensor", "Between", "Rule", "Reason"],
    edges.map((edge) => row([edge.tensor, `${edge.producer} → ${edge.consumer}`, edge.rule, edge.reason])),
  );
}

function showKernel(number) {
  const sketch = sketches[boxes[number].sketch];
  const repeat = (other) => html("button", { class: "repeat", onclick: () => showKernel(other) }, boxes[other].name);
  const others = repeatsOf(number).filter((other) => other !== number);
  const edges = report.unfused.filter((edge) => [edge.producer, edge.consumer].includes(sketch.name));
  show(
    [number],
    heading(`${sketch.name}: ${sketch.title}`),
    others.length ? html("p", {}, "In the other layers: ", others.map(repeat)) : [],
    facts([
      ["Source nodes", sketch.nodes.join(", ")],
      ["Schedule", sketch.schedule],
      ["Config", Object.entries(sketch.config).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(" ")],
      ["Work", `${(sketch.flops / 1e6).toFixed(2)} MFLOP over ${size(sketch.bytes)}`],
      ["Estimated", time(sketch.estimated_seconds)],
      ...(sketch.measured_seconds ? [["Measured", time(sketch.measured_seconds)]] : []),
    ]),
    heading("Components"),
    drawInside(sketch),
    table(["Component", "Type", "Memory"], sketch.components.map((each) => row([each.text, each.type, each.memory]))),
    edges.length ? [heading("Why it ends here"), reasons(edges)] : [],
    heading("Tile program"),
    html("pre", {}, sketch.tile_program),
    heading("Generated source"),
    html("pre", {}, sources.texts[sources.numbers[sketch.name]]),
  );
}

const ROLES = {
  input: "An input of the model.",
  output: "An output of the model.",
  concat: "No kernel: the operands are written in place.",
};

function showBox(number) {
  const box = boxes[number];
  if (box.role === "kernel") showKernel(number);
  else show([number], heading(box.name), html("p", {}, `${box.type}. ${ROLES[box.role]}`));
}

function goTo(number) {
  showBox(number);
  elements.get(drawing().stand_ins[number]).scrollIntoView({ block: "center", inline: "center" });
}

const goToSketch = (sketch) => goTo(boxOf(sketch.name));

function showOverview() {
  const rows = [...sketches].sort((first, second) => secondsOf(second) - secondsOf(first)).map((sketch) => {
    const measured = profiled.length ? [time(sketch.measured_seconds ?? 0)] : [];
    const cells = [sketch.name, sketch.title, time(sketch.estimated_seconds), ...measured];
    return row(cells, { class: "link", onclick: () => goToSketch(sketch) });
  });
  show(
    [],
    html("p", {}, "Each coloured box is a kernel. Click one for its components, schedule and source, or an orange " +
      "edge for why it was not fused. A folded layer shows the shapes of its first repeat, and the time of them all."),
    roofline(),
    heading("Kernels, slowest first"),
    table(["Kernel", "Does", "Estimated", ...(profiled.length ? ["Measured"] : [])], rows),
  );
}

// The roofs are the best rates that any kernel reached, so they hold for this machine and this thread count.
function roofline() {
  const points = profiled.filter((sketch) => sketch.flops && sketch.bytes).map((sketch) => ({
    sketch,
    x: Math.log10(sketch.flops / sketch.bytes),
    y: Math.log10(sketch.flops / sketch.measured_seconds / 1e9),
  }));
  if (!points.length) return [];
  const span = (values) => [Math.floor(Math.min(...values) - 0.05), Math.ceil(Math.max(...values) + 0.05)];
  const [[left, right], [bottom, top]] = [span(points.map((each) => each.x)), span(points.map((each) => each.y))];
  const across = (x) => 50 + ((x - left) / (right - left)) * 490;
  const up = (y) => 260 - ((y - bottom) / (top - bottom)) * 240;
  const decades = (low, high) => Array.from({ length: high - low + 1 }, (_, step) => low + step);
  const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
  const compute = Math.max(...points.map((each) => each.y));
  const memory = Math.max(...points.map((each) => each.y - each.x));
  const corners = [Math.max(left, bottom - memory), compute - memory, right];
  const roof = corners.map((x) => `${across(x)} ${up(Math.min(compute, x + memory))}`);
  const plot = svg(
    "svg",
    { id: "roofline", viewBox: "0 0 560 300" },
    decades(left, right).flatMap((x) => [
      svg("path", { class: "grid", d: `M${across(x)} 20V260` }),
      label(across(x), 275, "middle", `${Number(`1e${x}`)}`),
    ]),
    decades(bottom, top).flatMap((y) => [
      svg("path", { class: "grid", d: `M50 ${up(y)}H540` }),
      label(44, up(y) + 4, "end", `${Number(`1e${y}`)}`),
    ]),
    label(295, 294, "middle", "FLOP per byte"),
    label(0, 10, "start", "GFLOP/s"),
    svg("path", { d: `M${roof.join("L")}` }),
    points.map(({ sketch, x, y }) =>
      svg(
        "circle",
        { class: "point", cx: across(x), cy: up(y), r: 5, fill: colour(sketch), onclick: () => goToSketch(sketch) },
        svg("title", {}, sketch.name),
      ),
    ),
  );
  const rates = `${(10 ** compute).toFixed(1)} GFLOP/s and ${(10 ** memory).toFixed(1)} GB/s`;
  return [heading("Roofline"), plot, html("p", {}, `The roofs are the best rates that any kernel reached: ${rates}.`)];
}

function drawBox(at, scale, attributes, paint, title, subtitle) {
  const [x, y] = centre(at, scale);
  const shape = { x: x - scale.width / 2, y: y - scale.height / 2, width: scale.width, height: scale.height, rx: 6 };
  return svg(
    "g",
    attributes,
    svg("title", {}, `${title}: ${subtitle}`),
    svg("rect", { ...shape, fill: paint }),
    svg("text", { x, y: y - 2 }, cut(title, scale.letters)),
    svg("text", { x, y: y + 11 }, shorten(subtitle, scale.letters + 2)),
  );
}

// A line passes straight down through each row, and curves only between rows.
function curve(route, scale) {
  const points = route.map((at) => centre(at, scale));
  const [half, middle] = [scale.height / 2, scale.row / 2];
  const pieces = points.slice(1).map(([x, y], step) =>
    `v${half}C${points[step][0]} ${y - middle} ${x} ${y - middle} ${x} ${y - half}V${y}`);
  return `M${points[0].join(" ")}${pieces.join("")}`;
}

function frame(points, scale, zoom) {
  const corners = points.map((at) => centre(at, scale));
  const extent = (axis, room) => corners.reduce((most, corner) => Math.max(most, corner[axis]), 0) + room / 2 + MARGIN;
  const [width, height] = [extent(0, scale.width), extent(1, scale.height)];
  return { viewBox: `0 0 ${width} ${height}`, width: width * zoom, height: height * zoom };
}

// Dashed components are never stored.
function drawInside(sketch) {
  const { places, routes } = insides[sketches.indexOf(sketch)];
  const { viewBox, width } = frame([...places, ...routes.flat()], INSIDE, 0.85);
  const parts = sketch.components.map((each, number) =>
    drawBox(places[number], INSIDE, { class: `box ${each.memory}` }, colour(sketch), each.operator, each.type));
  return svg("svg", { id: "inside", viewBox, width }, routes.map((route) => svg("path", { d: curve(route, INSIDE) })), parts);
}

function drawKernel(number, at) {
  const box = boxes[number];
  const sketch = sketches[box.sketch];
  const repeats = repeatsOf(number);
  const seconds = () => repeats.reduce((total, other) => total + secondsOf(sketches[boxes[other].sketch]), 0);
  const attributes = { class: `box ${box.role}`, onclick: () => showBox(number) };
  const element = sketch
    ? drawBox(at, OUTSIDE, attributes, colour(sketch), box.title, `${box.name}, ${time(seconds())}`)
    : drawBox(at, OUTSIDE, attributes, "white", box.title, box.name);
  const [x, y] = centre(at, OUTSIDE);
  if (repeats.length > 1) {
    element.append(svg("text", { class: "repeats", x: x + OUTSIDE.width / 2 + 4, y: y + 4 }, `×${repeats.length}`));
  }
  return element;
}

function drawLine({ route, links }) {
  const d = curve(route, OUTSIDE);
  const hint = svg("title", {}, links.map((link) => `${link.tensor}: ${link.type}`).join("\n"));
  const edges = links.flatMap((link) => {
    const [producer, consumer] = link.ends.map((end) => boxes[end].name);
    return report.unfused.filter(
      (edge) => edge.tensor === link.tensor && edge.producer === producer && edge.consumer === consumer);
  });
  if (!edges.length) return svg("path", { d }, hint);
  const onclick = () => show(links[0].ends, heading("Not fused"), reasons(edges));
  return svg("g", { class: "unfused", onclick }, hint, svg("path", { d }), svg("path", { class: "grip", d }));
}

// The lines that leave one box start together, so they share a label.
function drawShapes(lines) {
  const leaving = new Map();
  for (const { route, links } of lines) {
    const key = route[0].join();
    if (!leaving.has(key)) leaving.set(key, { at: route[0], types: new Set() });
    leaving.get(key).types.add(links[0].type);
  }
  return [...leaving.values()].map(({ at, types }) => {
    const [x, y] = centre(at, OUTSIDE);
    return svg("text", { class: "shape", x: x + 6, y: y + OUTSIDE.height / 2 + 13 }, cut([...types].join("  "), 44));
  });
}

function zoom() {
  const { places, lines } = drawing();
  const points = [...Object.values(places), ...lines.flatMap((line) => line.route)];
  fill(byId("graph"), frame(points, OUTSIDE, byId("zoom").value), []);
}

function draw() {
  const { places, lines } = drawing();
  elements = new Map(Object.entries(places).map(([number, at]) => [Number(number), drawKernel(Number(number), at)]));
  byId("graph").replaceChildren();
  fill(byId("graph"), {}, [lines.map(drawLine), drawShapes(lines), [...elements.values()]]);
  zoom();
  mark(chosenBoxes);
  elements.get(drawing().stand_ins[chosenBoxes[0] ?? 0])?.scrollIntoView({ block: "nearest", inline: "center" });
}

function namesIn(box) {
  const sketch = sketches[box.sketch];
  const inner = sketch ? [...sketch.nodes, ...sketch.components.flatMap((each) => [each.result, each.operator])] : [];
  return [box.name, box.title, ...inner];
}

let lastFound = -1;

function findNext(event) {
  const wanted = byId("search").value.toLowerCase();
  if (event.key !== "Enter" || !wanted) return;
  const matches = boxes.flatMap((box, number) =>
    namesIn(box).some((name) => name.toLowerCase().includes(wanted)) ? [number] : []);
  lastFound = matches.find((number) => number > lastFound) ?? matches[0] ?? -1;
  if (lastFound < 0) show([], html("p", {}, "No node or tensor has that in its name."));
  else goTo(lastFound);
}

document.title = `${report.model} · sketchfuse`;
byId("model").textContent = report.model;
byId("summary").textContent = `${sketches.length} kernels for ${report.target}, ` +
  `estimated at ${time(report.estimated_seconds)}, with a workspace of ${size(report.workspace_bytes)}`;
byId("fold").addEventListener("change", draw);
byId("zoom").addEventListener("input", zoom);
byId("search").addEventListener("keydown", findNext);
byId("overview").addEventListener("click", showOverview);
draw();
showOverview();
