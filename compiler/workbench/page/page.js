"use strict";

// Names come from a model, so they reach the page only as text nodes.
const { report, drawing, sources } = JSON.parse(document.getElementById("data").textContent);
const [BOX_WIDTH, BOX_HEIGHT, COLUMN, ROW, MARGIN] = [150, 34, 170, 56, 24];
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
const colour = (sketch) => `hsl(${(sketches.indexOf(sketch) * 137.5) % 360} 70% 82%)`;
const shorten = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);
const time = (seconds) => (seconds < 1e-3 ? `${(seconds * 1e6).toFixed(1)} µs` : `${(seconds * 1e3).toFixed(2)} ms`);
const size = (bytes) => (bytes < 2 ** 20 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const heading = (text) => html("h2", {}, text);
const row = (cells, attributes = {}) => html("tr", attributes, cells.map((cell) => html("td", {}, cell)));
const table = (titles, rows) => html("table", {}, html("tr", {}, titles.map((title) => html("th", {}, title))), rows);
const facts = (pairs) => table([], pairs.map(([name, value]) => html("tr", {}, html("th", {}, name), html("td", {}, value))));
const centre = ([column, line]) => [MARGIN + BOX_WIDTH / 2 + column * COLUMN, MARGIN + BOX_HEIGHT / 2 + line * ROW];

function show(chosen, ...content) {
  for (const box of drawing.boxes) box.element.classList.toggle("chosen", chosen.includes(sketches[box.sketch]?.name));
  byId("details").replaceChildren(...content.flat());
  byId("details").scrollTop = 0;
}

function reasons(edges) {
  return table(
    ["Tensor", "Between", "Rule", "Reason"],
    edges.map((edge) => row([edge.tensor, `${edge.producer} → ${edge.consumer}`, edge.rule, edge.reason])),
  );
}

function showSketch(sketch) {
  const edges = report.unfused.filter((edge) => [edge.producer, edge.consumer].includes(sketch.name));
  show(
    [sketch.name],
    heading(sketch.name),
    facts([
      ["Source nodes", sketch.nodes.join(", ")],
      ["Schedule", sketch.schedule],
      ["Config", Object.entries(sketch.config).map(([name, value]) => `${name}=${JSON.stringify(value)}`).join(" ")],
      ["Work", `${(sketch.flops / 1e6).toFixed(2)} MFLOP over ${size(sketch.bytes)}`],
      ["Estimated", time(sketch.estimated_seconds)],
      ...(sketch.measured_seconds ? [["Measured", time(sketch.measured_seconds)]] : []),
    ]),
    heading("Components"),
    table(["Component", "Type", "Memory"], sketch.components.map((each) => row([each.text, each.type, each.memory]))),
    edges.length ? [heading("Why it ends here"), reasons(edges)] : [],
    heading("Tile program"),
    html("pre", {}, sketch.tile_program),
    heading("Generated source"),
    html("pre", {}, sources.texts[sources.numbers[sketch.name]]),
  );
}

function showBox(box) {
  if (box.sketch !== null) return showSketch(sketches[box.sketch]);
  const what = box.operands.length ? "No kernel: the operands are written in place." : "An input of the model.";
  return show([], heading(box.result), html("p", {}, `${box.type}. ${what}`));
}

function goTo(box) {
  showBox(box);
  box.element.scrollIntoView({ block: "center", inline: "center" });
}

const goToSketch = (sketch) => goTo(drawing.boxes.find((box) => sketches[box.sketch] === sketch));

function showOverview() {
  const seconds = (sketch) => sketch.measured_seconds ?? sketch.estimated_seconds;
  const rows = [...sketches].sort((first, second) => seconds(second) - seconds(first)).map((sketch) => {
    const measured = profiled.length ? [time(sketch.measured_seconds ?? 0)] : [];
    const cells = [sketch.name, shorten(sketch.nodes.join(", "), 48), time(sketch.estimated_seconds), ...measured];
    return row(cells, { class: "link", onclick: () => goToSketch(sketch) });
  });
  show(
    [],
    html("p", {}, "Boxes of one colour are one sketch, and dashed ones are never stored. Click a box for its " +
      "schedule and source, or an orange edge for why it was not fused."),
    roofline(),
    heading("Sketches, slowest first"),
    table(["Sketch", "Source nodes", "Estimated", ...(profiled.length ? ["Measured"] : [])], rows),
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

function drawBox(box) {
  const [x, y] = centre(box.at);
  const sketch = sketches[box.sketch];
  const shape = { x: x - BOX_WIDTH / 2, y: y - BOX_HEIGHT / 2, width: BOX_WIDTH, height: BOX_HEIGHT, rx: 6 };
  box.element = svg(
    "g",
    { class: `box ${box.memory}`, onclick: () => showBox(box) },
    svg("title", {}, `${box.result}: ${box.type}`),
    svg("rect", { ...shape, fill: sketch ? colour(sketch) : "white" }),
    svg("text", { x, y: y - 2 }, box.operator),
    svg("text", { x, y: y + 11 }, shorten(box.result, 24)),
  );
  return box.element;
}

function drawLine(line) {
  const [source, target] = line.ends.map((number) => drawing.boxes[number]);
  // A line passes straight down through each row, and curves only between rows.
  const points = [source.at, ...line.route, target.at].map(centre);
  const curves = points.slice(1).map(([x, y], step) =>
    `v${BOX_HEIGHT / 2}C${points[step][0]} ${y - ROW / 2} ${x} ${y - ROW / 2} ${x} ${y - BOX_HEIGHT / 2}V${y}`);
  const d = `M${points[0].join(" ")}${curves.join("")}`;
  const consumer = sketches[target.sketch]?.name;
  const edges = report.unfused.filter((edge) => edge.tensor === line.tensor && edge.consumer === consumer);
  if (!edges.length) return svg("path", { d });
  const onclick = () => show([edges[0].producer, consumer], heading("Not fused"), reasons(edges));
  return svg("g", { class: "unfused", onclick }, svg("path", { d }), svg("path", { class: "grip", d }));
}

function zoom() {
  const corners = [...drawing.boxes.map((box) => box.at), ...drawing.lines.flatMap((line) => line.route)].map(centre);
  const extent = (axis, room) => corners.reduce((most, corner) => Math.max(most, corner[axis]), 0) + room / 2 + MARGIN;
  const [width, height, scale] = [extent(0, BOX_WIDTH), extent(1, BOX_HEIGHT), byId("zoom").value];
  fill(byId("graph"), { viewBox: `0 0 ${width} ${height}`, width: width * scale, height: height * scale }, []);
}

let lastFound = -1;

function findNext(event) {
  const wanted = byId("search").value.toLowerCase();
  if (event.key !== "Enter" || !wanted) return;
  const matches = drawing.boxes.flatMap((box, number) =>
    [box.result, box.operator, ...box.nodes].some((name) => name.toLowerCase().includes(wanted)) ? [number] : []);
  lastFound = matches.find((number) => number > lastFound) ?? matches[0] ?? -1;
  if (lastFound < 0) show([], html("p", {}, "No node or tensor has that in its name."));
  else goTo(drawing.boxes[lastFound]);
}

document.title = `${report.model} · sketchfuse`;
byId("model").textContent = report.model;
byId("summary").textContent = `${sketches.length} kernels for ${report.target}, ` +
  `estimated at ${time(report.estimated_seconds)}, with a workspace of ${size(report.workspace_bytes)}`;
fill(byId("graph"), {}, [drawing.lines.map(drawLine), drawing.boxes.map(drawBox)]);
byId("zoom").addEventListener("input", zoom);
byId("search").addEventListener("keydown", findNext);
byId("overview").addEventListener("click", showOverview);
zoom();
showOverview();
drawing.boxes[0]?.element.scrollIntoView({ block: "nearest", inline: "center" });
