// The strip of the last answers, and the gallery's shelves.
import { $, JUNK, answerOf, button, element, fill, fullName, number } from "./dom.js";
import { classes, earlierEntry, model } from "./model.js";

const SIDE = 160; // pixels

export function drawRecent() {
  const open = model.view === "earlier" && earlierEntry().image;
  const thumbnails = model.state.recent.map((entry, place) => {
    const picture = element("img", { src: `image/${entry.image}?side=${SIDE}`, alt: "" });
    const attributes = { title: `Change the answer for ${fullName(entry)}`, "aria-current": entry.image === open };
    return button("revisit", place, attributes, picture, element("span", {}, answerOf(entry)));
  });
  fill($("recent"), thumbnails.length ? thumbnails : [element("p", {}, "Your last answers will show here. Click one to change it.")]);
}

export function drawShelves() {
  const { view, shelf, state } = model;
  const inGallery = view === "gallery" || (view === "earlier" && model.earlier.back === "gallery");
  $("to-questions").textContent = state.kind === "loop" ? "Label" : "Review";
  $("to-questions").setAttribute("aria-current", !inGallery);
  $("to-gallery").setAttribute("aria-current", inGallery);
  $("shelves").hidden = view !== "gallery";
  if (view !== "gallery") return;
  const others = [
    ["Junk", state.junk, "labelled", JUNK],
    ["Taken out", state.taken_out, "out"],
    ["No label", state.unlabelled, "unlabelled"],
    ["Skipped", state.progress.skipped, "skipped"],
  ].filter(([, count]) => count);
  const shelves = [["History", null, "history"], ...classes().map(([name, count]) => [name, count, "labelled", name]), ...others];
  const tabs = shelves.map(([text, count, status, label]) => {
    const isOpen = status === shelf.status && label === shelf.label;
    return button("gallery", { status, label }, { "aria-current": isOpen }, text, element("small", {}, count === null ? "" : number(count)));
  });
  const pages = [["Newer", shelf.start - shelf.page], ["Older", shelf.start + shelf.page]].map(([text, start]) => {
    const made = button("gallery", { status: shelf.status, label: shelf.label, start }, {}, text);
    return Object.assign(made, { disabled: start < 0 || start >= shelf.total, hidden: shelf.total <= shelf.page });
  });
  fill($("shelves"), [element("div", {}, ...tabs), ...pages]);
  $("shelves").querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest", inline: "nearest" });
}
