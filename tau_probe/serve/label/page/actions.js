// What each button and key does. An action changes the model; main.js draws it afterwards.
import { askForName } from "./classes.js";
import { JUNK, tell } from "./dom.js";
import { choices, earlierEntry, isAsking, model } from "./model.js";
import { call, undoLast } from "./server.js";

// Those that write an answer about what is on the stage.
export const ANSWERS = ["accept", "give", "keep", "drop", "junk", "skip"];
let lastChosen = null; // where a range that is chosen with Shift begins

export const actions = {
  give: (label) => answer(label),
  junk: () => answer(JUNK),
  drop: () => answer(""),
  keep: () => answer(null, true),
  skip: () => answer(null),
  accept: () => answer(model.state.question.suggested, model.state.question.suggested === null),

  refresh: async () => adopt(await call("state")),
  goOn: async (longShots) => adopt(await call("go-on", { long_shots: longShots })),
  addClass: async (name) => adopt(await call("add-class", { name })),

  async undo() {
    const state = await undoLast();
    if (model.view !== "gallery") model.view = "question";
    await adopt(state);
  },

  async rename(old) {
    const request = await askForName(old);
    if (!request) return;
    const state = await call("rename-class", request);
    if (model.view === "earlier") model.view = model.earlier.back;
    if (model.shelf?.label === old) model.shelf = { status: "history" };
    await adopt(state);
  },

  async lookAlikes() {
    if (model.view === "look-alikes") return actions.leave();
    model.lookAlikes = await call(`look-alikes/${model.state.question.image}`);
    model.view = "look-alikes";
  },

  choose(image, event) {
    const all = choices(), ends = [all.indexOf(lastChosen), all.indexOf(image)];
    const isRange = event?.shiftKey && ends[0] >= 0;
    const method = model.chosen.has(image) ? "delete" : "add";
    for (const each of isRange ? all.slice(Math.min(...ends), Math.max(...ends) + 1) : [image]) model.chosen[method](each);
    lastChosen = image;
  },

  invert() {
    model.chosen = new Set(choices().filter((image) => !model.chosen.has(image)));
  },

  async gallery(which) {
    const { status, label, start = 0 } = which ?? model.shelf ?? { status: "history" };
    const query = new URLSearchParams({ status, start, ...(label && { label }) });
    model.shelf = { status, label, ...(await call(`gallery?${query}`)) };
    model.view = "gallery";
  },

  open(image) {
    const place = choices().findIndex((each) => (image === null ? model.chosen.has(each) : each === image));
    Object.assign(model, { view: "earlier", earlier: { entries: model.shelf.images, place, back: "gallery" } });
  },

  revisit(place) {
    const entries = model.state.recent;
    if (entries[place]) Object.assign(model, { view: "earlier", earlier: { entries, place, back: "question" } });
  },

  older: () => void model.earlier.place++,
  newer: () => (model.earlier.place ? void model.earlier.place-- : actions.back()),
  back: () => void (model.view = model.earlier.back),
  leave: () => void (model.view = "question"),
};

// The label is a class, "" for none, or null to skip or to keep.
async function answer(label, keep = false) {
  if (isAsking()) {
    const { question } = model.state;
    if (!question) return;
    const state = await call("answer", { image: question.image, label, keep, others: [...model.chosen] });
    model.view = "question";
    return adopt(state);
  }
  const images = model.view === "earlier" ? [earlierEntry().image] : [...model.chosen];
  const state = await call("relabel", { images, label });
  if (model.view === "earlier") actions.back();
  model.chosen.clear();
  await adopt(state);
}

async function adopt(state) {
  const isSame = state.question?.image === model.state?.question?.image;
  if (model.view === "look-alikes" && !isSame) model.view = "question";
  model.state = state;
  if (state.notice) tell(state.notice);
  if (model.view === "gallery") await actions.gallery();
}
