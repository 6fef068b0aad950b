// The pictures that the next answer is about.
import { $, answerOf, button, className, counted, element, fullName } from "./dom.js";
import { choices, earlierEntry, model } from "./model.js";
import * as pace from "./pace.js";
import * as zoom from "./zoom.js";

const TILE_SIDE = 320, SMALLEST_TILE = 56; // pixels
let drawn = null; // what the stage shows, so that it is not drawn again over a zoom or a choice

export async function drawStage() {
  const [layout, subject, build] = scene();
  const key = JSON.stringify([model.view, subject]);
  if (key !== drawn) {
    drawn = key;
    pace.hidden();
    model.chosen = new Set(chosenAtFirst());
    const parts = await Promise.all(build());
    $("stage").className = layout;
    $("stage").replaceChildren(...parts);
    $("stage").scrollTop = 0;
    $("zoom").hidden = !$("stage").querySelector(".pane img");
    zoom.fit();
    fitTiles();
    pace.shown();
  }
  drawChoice();
  for (const image of model.state.coming) new Image().src = `image/${image}`;
}

export function drawChoice() {
  for (const each of $("stage").querySelectorAll("[data-action=choose]")) {
    each.setAttribute("aria-pressed", model.chosen.has(Number(each.dataset.value)));
  }
}

// The layout, what is shown in it, and how to build that.
function scene() {
  const { view, shelf, lookAlikes, state: { question, progress } } = model;
  if (view === "gallery") {
    return ["gallery", shelf, () => (shelf.total ? shelf.images.map(entryTile) : [notice("There is nothing here.")])];
  }
  if (view === "earlier") return ["single", earlierEntry(), () => [pane(earlierEntry().image)]];
  if (!question) return ["single", progress, () => [ending()]];
  const { image, members, cards } = question;
  if (view === "look-alikes") return ["tiles", [image, lookAlikes], () => [image, ...lookAlikes].map(tile)];
  if (cards.length) return ["cards", cards, () => cards.map(card)];
  if (members.length) return ["tiles", members, () => members.map(tile)];
  return ["single", image, () => [pane(image)]];
}

function chosenAtFirst() {
  if (model.view === "gallery") return [];
  const cards = model.view === "question" && model.state.question?.cards;
  return cards?.length ? cards.filter((each) => each.is_chosen).map((each) => each.image) : choices();
}

const notice = (...children) => element("div", { class: "notice" }, ...children);

async function picture(image, side) {
  const made = element("img", { src: `image/${image}` + (side ? `?side=${side}` : ""), alt: "", draggable: false });
  return made.decode().then(() => made, () => notice("This file is gone or has changed."));
}

const pane = async (image) => element("div", { class: "pane" }, await picture(image));

async function tile(image) {
  const made = button("choose", image, { class: "tile", "aria-label": "Label this one too" }, await picture(image, TILE_SIDE));
  made.disabled = !choices().includes(image);
  if (!made.querySelector("img")) model.chosen.delete(image);
  return made;
}

// These are many, and none is chosen unseen, so they load as they come into view.
function entryTile(entry) {
  const small = element("img", { src: `image/${entry.image}?side=${TILE_SIDE}`, alt: "", loading: "lazy" });
  const caption = [element("b", {}, answerOf(entry)), element("span", {}, entry.name)];
  return button("choose", entry.image, { class: "tile", title: fullName(entry) }, small, ...caption);
}

async function card(about) {
  const labels = about.labels.map(className).join(" and ") || "no label";
  const heading = element("div", {}, element("b", {}, about.is_chosen === null ? "In the other set" : labels));
  if (about.is_chosen !== null && choices().length > 1) {
    heading.prepend(button("choose", about.image, { class: "tick" }, "Keep"));
  }
  const lines = [fullName(about), about.size].map((text) => element("p", {}, text));
  const findings = about.findings.map((text) => element("p", { class: "finding" }, text));
  return element("figure", {}, await pane(about.image), element("figcaption", {}, heading, ...lines, ...findings));
}

function ending() {
  const { kind, progress: { skipped, long_shots: longShots } } = model.state;
  const noun = kind === "groups" ? "group" : "image", parts = [];
  if (skipped) {
    parts.push(element("h1", {}, `You skipped ${counted(skipped, noun)}.`), button("goOn", false, {}, "Go back to the skipped"));
  } else {
    parts.push(element("h1", {}, kind === "loop" ? "Every image has an answer." : "The review is done."));
  }
  if (longShots) {
    const text = `The audit also lists ${counted(longShots, "long shot")}. Most such labels are right.`;
    parts.push(element("p", {}, text), button("goOn", true, {}, "Review the long shots"));
  }
  return notice(...parts, element("p", {}, "Every answer is saved. To finish, press Ctrl+C in the terminal."));
}

// Tiles are as large as lets them all show, down to a size at which they scroll instead.
function fitTiles() {
  const { clientWidth: width, clientHeight: height, children } = $("stage");
  let columns = 1;
  while (Math.ceil(children.length / columns) * (width / columns) > height && width / (columns + 1) >= SMALLEST_TILE) columns++;
  $("stage").style.setProperty("--columns", columns);
}
addEventListener("resize", fitTiles);
