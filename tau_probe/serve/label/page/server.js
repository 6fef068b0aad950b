// Calls to tau-probe, and the steps that this tab has taken there.
const STEPS = `steps ${location.pathname}`; // The path holds a token that is new at each start.

export async function call(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, body ? post : {}).catch(() => {
    throw new Error("tau-probe has stopped. Earlier answers are saved: run it again to go on.");
  });
  const reply = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(reply?.error ?? "That failed. The terminal says why.");
  if (reply?.step) remember([...ownSteps(), reply.step]);
  return reply;
}

// Undo takes back only these, so never another tab's answer. They last through a reload.
export const ownSteps = () => JSON.parse(sessionStorage.getItem(STEPS) ?? "[]");
const remember = (steps) => sessionStorage.setItem(STEPS, JSON.stringify(steps));

export async function undoLast() {
  const steps = ownSteps();
  const state = await call("undo", { step: steps.pop() });
  remember(steps);
  return state;
}
