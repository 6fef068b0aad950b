// Users' text reaches the page only through textContent and attributes, never as markup.
const CLASS_KEYS = "1234567890qwertyiopadfhlzcvbm";
const ACTION_KEYS = { enter: "accept", k: "keep", x: "drop", g: "grid", j: "junk", s: "skip", u: "undo" };
const SMALLEST_TILE = 56; // pixels
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;

let state = null, estimate = null, estimatedRound = 0;
let grid = null; // while look-alikes or a group are shown: whether each is chosen
let busy = false;

function element(tag, text = "", attributes = {}) {
  const svg = ["polyline", "circle", "line", "text"].includes(tag);
  const made = svg ? document.createElementNS($("curve").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

async function call(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body ? post : {}).catch(() => {
    throw new Error("tau-probe has stopped. Earlier answers are saved: run it again to go on.");
  });
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(reply.error ?? "That failed. The terminal says why.");
  return reply;
}

// A key pressed before the next picture shows would label an image that nobody has seen.
async function step(work) {
  if (busy) return;
  document.body.classList.toggle("busy", (busy = true));
  $("message").hidden = true;
  try {
    await work();
  } catch (error) {
    Object.assign($("message"), { textContent: error.message, hidden: false });
    [state, grid] = [await call("state").catch(() => state), null];
  }
  if (state) await draw();
  document.body.classList.toggle("busy", (busy = false));
}

function answer(label) {
  if (!state?.question) return;
  const others = [...(grid ?? [])].filter(([, chosen]) => chosen).map(([image]) => image);
  step(async () => ([state, grid] = [await call("answer", { image: state.question.image, label, others }), null]));
}

async function picture(image, side) {
  const made = element("img", "", { src: `image/${image}` + (side ? `?side=${side}` : ""), alt: "" });
  return made.decode().then(() => made, () => element("p", "This file is gone or has changed."));
}

async function tile(image) {
  const made = element("button", "", { "aria-pressed": grid.get(image) ?? true, "aria-label": "Label this one too" });
  made.disabled = !grid.has(image);
  made.append(await picture(image, 320));
  const choose = (chosen) => (grid.set(image, chosen), made.setAttribute("aria-pressed", chosen));
  if (!made.disabled && !made.querySelector("img")) choose(false);
  made.onclick = () => (choose(!grid.get(image)), made.blur());
  return made;
}

async function draw() {
  const asked = state.question;
  let shown = [element("p", state.is_review ? "The review is done." : "No image is left to label.")];
  const isGroup = Boolean(asked?.members.length);
  if (isGroup) grid ??= new Map(asked.members.map((image) => [image, true]));
  if (asked && grid) shown = [...new Set([asked.image, ...grid.keys()])].map(tile);
  else if (asked) shown = [asked.image, asked.related].filter((image) => image !== null).map((image) => picture(image));
  $("stage").replaceChildren(...(await Promise.all(shown)));
  $("stage").classList.toggle("grid", Boolean(grid));
  $("stage").classList.toggle("group", isGroup);
  for (const image of state.coming) new Image().src = `image/${image}`;

  $("progress").textContent = !asked ? "Done" : state.is_review ? `${state.left} left to review` : `Round ${state.round}, ${state.left} left`;
  $("saved").textContent = `${state.labels} labels saved in ${state.table}`;
  const ofGroup = isGroup ? `${asked.reason} Here are ${grid.size}. ` : "";
  $("caption").textContent = grid ? `${ofGroup}Click those that differ, then give the rest one label.` : asked ? `${asked.name}: ${asked.reason}` : "";
  const sure = asked?.confidence ? ` (${percent(asked.confidence)})` : "";
  $("accept").lastChild.textContent = `Accept ${asked?.suggested}${sure}`;
  $("keep").lastChild.textContent = `Keep ${asked?.label}`;
  $("drop").lastChild.textContent = isGroup ? "They belong, with no class" : "Take its label off";
  $("grid").lastChild.textContent = isGroup ? "Invert the choice" : "Look-alikes";
  const drop = isGroup ? !state.classes.length : asked?.label;
  const offered = { accept: asked?.suggested, keep: asked?.label, drop, grid: isGroup || (asked && !state.is_review), junk: asked, skip: asked };
  for (const [id, value] of Object.entries(offered)) $(id).hidden = !value;
  $("undo").disabled = !state.can_undo;
  $("stopping").hidden = state.is_review;
  drawClasses();
  fitTiles();
  const round = asked ? state.round : -state.labels;
  if (!state.is_review && estimatedRound !== round) {
    estimatedRound = round;
    call("accuracy").then((found) => ((estimate = found), drawEstimate(), drawClasses()), () => {});
  }
}

// A group's tiles are as large as lets them all show, down to a size at which they scroll instead.
function fitTiles() {
  if (!state?.question?.members.length) return;
  const { clientWidth: width, clientHeight: height, children } = $("stage");
  let columns = 1;
  while (Math.ceil(children.length / columns) * (width / columns) > height && width / (columns + 1) >= SMALLEST_TILE) columns++;
  $("stage").style.setProperty("--columns", columns);
}
window.onresize = fitTiles;

function drawClasses() {
  const shares = new Map(Object.entries(estimate?.by_class ?? {}));
  $("recognised").textContent = estimate ? "right" : "";
  $("classes").replaceChildren(...state.classes.map(([name, count], place) => {
    const made = element("button", "", { class: name === state.question?.suggested ? "suggested" : "" });
    if (CLASS_KEYS[place]) made.append(element("kbd", CLASS_KEYS[place].toUpperCase()));
    made.append(element("span", name), element("small", count), element("small", shares.has(name) ? percent(shares.get(name)) : ""));
    made.onclick = () => answer(name);
    return made;
  }));
  $("names").replaceChildren(...state.classes.map(([name]) => element("option", "", { value: name })));
}

function drawEstimate() {
  $("accuracy").textContent = estimate ? percent(estimate.value) : "";
  $("interval").textContent = estimate ? `${percent(estimate.low)} to ${percent(estimate.high)}` : "It takes a round with two or more classes.";
  $("advice").textContent = estimate ? "By number of labels. Once the curve is flat, more labels help little. Classes with no label yet are not counted." : "";
  $("curve").replaceChildren();
  if (!estimate?.curve.length) return;
  const bottom = Math.min(estimate.low, ...estimate.curve.map(([, value]) => value)) - 0.02;
  const x = (labels) => 260 * labels / estimate.labels - 10, y = (value) => 108 - 90 * (value - bottom) / (1 - bottom);
  const end = x(estimate.labels);
  $("curve").append(
    element("line", "", { x1: end, x2: end, y1: y(estimate.low), y2: y(estimate.high) }),
    element("polyline", "", { points: estimate.curve.map(([labels, value]) => `${x(labels)},${y(value)}`).join(" ") }),
    ...estimate.curve.flatMap(([labels, value]) => [
      element("circle", "", { cx: x(labels), cy: y(value), r: 3 }),
      element("text", percent(value), { x: x(labels), y: y(value) - 8 }),
      element("text", labels, { x: x(labels), y: 124 }),
    ]),
  );
}

const actions = {
  accept: () => answer(state.question.suggested),
  keep: () => answer(state.question.label),
  drop: () => answer(""),
  junk: () => answer("_junk"),
  skip: () => answer(null),
  undo: () => step(async () => ([state, grid] = [await call("undo", {}), null])),
  grid: () => step(async () => {
    if (state.question.members.length) grid = new Map([...grid].map(([image, chosen]) => [image, !chosen]));
    else grid = grid ? null : new Map((await call(`look-alikes/${state.question.image}`)).map((image) => [image, true]));
  }),
};
for (const [id, act] of Object.entries(actions)) $(id).onclick = () => ($(id).blur(), state && act());

$("naming").onsubmit = (event) => {
  event.preventDefault();
  if (busy || !$("name").value.trim()) return;
  answer($("name").value);
  $("name").value = "";
  $("name").blur();
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (event.target === $("name")) return key === "escape" ? $("name").blur() : undefined;
  if (!state || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "enter" && event.target.tagName === "BUTTON") return; // It presses that button.
  const action = $(ACTION_KEYS[key]), named = key.length === 1 && state.classes[CLASS_KEYS.indexOf(key)];
  if (key === "n") $("name").focus();
  else if (action && !action.hidden) action.click();
  else if (named) answer(named[0]);
  else return;
  event.preventDefault();
};

step(async () => (state = await call("state")));
