// The caption and the buttons under the stage. In each view, every button has a place of its own.
import { $, JUNK, answerOf, button, counted, element, fill, fullName, number, percent } from "./dom.js";
import { choices, classes, earlierEntry, model } from "./model.js";
import { ownSteps } from "./server.js";

const KEY_NAMES = { enter: "Enter", escape: "Esc", arrowleft: "←", arrowright: "→" };

export function drawToolbar() {
  $("caption").textContent = $("caption").title = caption();
  fill($("actions"), buttons().map(([action, key, text, isOffered], place) => {
    const made = button(action, null, { id: action, "data-key": key, title: text, class: place ? "" : "primary" });
    if (key) made.append(element("kbd", {}, KEY_NAMES[key] ?? key.toUpperCase()));
    made.append(element("span", {}, text));
    made.disabled = !isOffered;
    return made;
  }));
}

// Each is its action, key and text, and whether it can be used now.
function buttons() {
  const { view, chosen, state: { kind, question } } = model;
  const undo = ["undo", "u", "Undo", ownSteps().length];
  if (view === "gallery") {
    const isOut = model.shelf.status === "out"; // Where there are classes, giving one puts it back.
    return [
      ["open", "enter", "Enlarge", chosen.size],
      ["invert", "g", chosen.size ? "Invert" : "Choose all", choices().length],
      isOut && !classes().length ? ["keep", "k", "Put back", chosen.size] : ["drop", "x", "Take out", chosen.size && !isOut],
      ["junk", "j", "Junk", chosen.size],
      undo,
    ];
  }
  if (view === "earlier") {
    return [
      ["back", "escape", "Leave it as it is", true],
      ["older", "arrowleft", "Earlier", model.earlier.place + 1 < model.earlier.entries.length],
      ["newer", "arrowright", "Later", true],
      ["drop", "x", "Take out", true],
      ["junk", "j", "Junk", true],
      undo,
    ];
  }
  const own = {
    loop: [["lookAlikes", "g", view === "question" ? "Look-alikes" : "Only this", question]],
    groups: [["drop", "x", "They belong", question && !classes().length], ["invert", "g", "Invert", question]],
    audit: [["keep", "k", "Keep", question], ["drop", "x", "Take out", question], ["invert", "g", "Swap", choices().length > 1]],
  }[kind];
  const offer = suggestion();
  return [
    ["accept", "enter", offer ?? "No suggestion", offer],
    ...own,
    ["junk", "j", "Junk", question],
    ["skip", "s", "Skip", question],
    undo,
  ];
}

function suggestion() {
  const { kind, question } = model.state;
  if (!question) return null;
  const { suggested, confidence, members, cards } = question, several = members.length > 1;
  if (kind !== "audit") return suggested && `Accept ${suggested}` + (confidence ? ` (${percent(confidence)})` : "");
  if (suggested === "") return several ? "Take them all out" : "Take it out";
  if (suggested === JUNK) return "Call it junk";
  if (suggested) return `${several ? "Keep as" : "Change to"} ${suggested}`;
  const agree = new Set(cards.flatMap((each) => each.labels)).size < 2;
  return several && agree ? "Keep the ticked" : null;
}

function caption() {
  const { view, chosen, shelf, state: { kind, question } } = model;
  if (view === "gallery") {
    const part = shelf.total > shelf.page ? `${number(shelf.start + 1)} to ${number(shelf.start + shelf.images.length)} of ` : "";
    const next = chosen.size ? `A class now goes to the ${chosen.size} chosen.` : "Click those to change, then their class.";
    return `${part}${counted(shelf.total, "image")}. ${next}`;
  }
  if (view === "earlier") return `Your answer was: ${answerOf(earlierEntry())}. A class now replaces it. ${fullName(earlierEntry())}`;
  if (!question) return "";
  if (kind === "audit") {
    if (question.members.length > 1) return `These ${question.members.length} are copies. The ticked ones stay, with their own label or the class that you give. The others are taken out.`;
    if (question.cards[0].labels.length > 1) return "Give it one class, or take it out of the set.";
    return "Give it a class, keep it as it is, or take it out of the set.";
  }
  if (view === "question" && kind === "loop") return `${question.name}: ${question.reason}`;
  const ofGroup = kind === "groups" ? `${question.reason} Here are ${question.members.length}. ` : "";
  return `${ofGroup}Click those that differ, then give the rest one label.`;
}
