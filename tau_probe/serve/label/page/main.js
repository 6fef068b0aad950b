// Runs one action at a time, and draws the page after each.
import { ANSWERS, actions } from "./actions.js";
import { drawClasses } from "./classes.js";
import { $, tell } from "./dom.js";
import { drawRecent, drawShelves } from "./history.js";
import { listen } from "./keys.js";
import { model } from "./model.js";
import * as pace from "./pace.js";
import { drawEstimate, drawProgress } from "./progress.js";
import { call } from "./server.js";
import { drawChoice, drawStage } from "./stage.js";
import { drawToolbar } from "./toolbar.js";

const CHOICES = ["choose", "invert"]; // They need no call to the server.
const QUEUED = ["addClass", "undo"]; // They mean the same whatever is shown, so they wait their turn.
let running = null, estimatedFor = null, edits = 0;

// Resolves to whether the action was done.
async function run(action, value = null, isMeant = () => true, event = null) {
  while (running && QUEUED.includes(action)) await running;
  if (running || (ANSWERS.includes(action) && !isMeant())) return false;
  if (CHOICES.includes(action)) {
    actions[action](value, event);
    drawChoice();
    drawToolbar();
    return true;
  }
  document.body.classList.add("busy");
  running = perform(action, value).finally(() => {
    running = null;
    document.body.classList.remove("busy");
  });
  return running;
}

async function perform(action, value) {
  let isDone = true;
  if (action !== "refresh") tell(null);
  if (action === "rename" || (ANSWERS.includes(action) && ["gallery", "earlier"].includes(model.view))) edits++;
  try {
    await actions[action](value);
  } catch (error) {
    isDone = false;
    await actions.refresh().catch(() => {});
    tell(error.message, "error");
  }
  if (model.state) await draw();
  return isDone;
}

async function draw() {
  drawShelves(); // First, as it changes the size of the stage.
  await drawStage();
  for (const part of [drawToolbar, drawRecent, drawProgress, drawClasses, drawEstimate]) part();
  estimate();
}

// It is slow, so it is made once a round, and when earlier labels change.
async function estimate() {
  const { kind, question, round, labels } = model.state, subject = [question ? round : -labels, edits].join();
  if (kind !== "loop" || estimatedFor === subject) return;
  estimatedFor = subject;
  const found = await call("accuracy").catch(() => null);
  if (estimatedFor !== subject) return;
  model.estimate = found;
  drawEstimate();
  drawClasses();
}

function press({ disabled, dataset }, isMeant, event) {
  if (!disabled) run(dataset.action, JSON.parse(dataset.value ?? "null"), isMeant, event);
}

document.onclick = (event) => {
  const target = event.target.closest("button");
  if (!target || target.form || !model.state) return;
  if (event.detail) target.blur(); // Or the next Enter would press it again.
  if (target.dataset.action) press(target, ANSWERS.includes(target.dataset.action) ? pace.pressed() : undefined, event);
};
$("stage").addEventListener("dblclick", (event) => {
  const tile = event.target.closest(".gallery .tile");
  if (tile) run("open", Number(tile.dataset.value));
});
$("message").onclick = () => tell(null);
// Another tab, or an editor, may have changed the table meanwhile.
addEventListener("focus", () => run("refresh"));

listen(run, press);
run("refresh");
