// A simulator in another language: CartPole in JavaScript, which asks Repertory for each push.
// It needs Node 18 or later, and no package. The same program trains a run, or plays a served policy.
//
//   repertory launch external.yaml
//   node examples/serving/cartpole.mjs http://127.0.0.1:8791 [EPISODES]

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const [url, episodes = Infinity] = process.argv.slice(2);
const headers = { "Content-Type": "application/json" };
if (process.env.REPERTORY_TOKEN) headers.Authorization = `Bearer ${process.env.REPERTORY_TOKEN}`;

// Sends a request until the server has answered it. A repeat is safe, since it counts once.
async function post(call, fields) {
  for (const deadline = Date.now() + 300_000; Date.now() < deadline; await sleep(100)) {
    try {
      const options = { method: "POST", headers, body: JSON.stringify(fields), signal: AbortSignal.timeout(15_000) };
      const response = await fetch(`${url}/v1/${call}`, options);
      if (![408, 429, 502, 503, 504].includes(response.status)) return await response.json();
    } catch {
      // The server is away, perhaps in a restart.
    }
  }
  throw new Error(`${url} did not answer for five minutes`);
}

function checked(answer) {
  if (answer.status === 410) {
    console.log(answer.error);
    process.exit(0);
  }
  if (answer.error) throw new Error(answer.error);
  return answer;
}

class Episode {
  async start(resumed = false) {
    this.name = randomUUID();
    this.sequence = 0;
    checked(await post("start", { episode: this.name, resumed }));
    return this;
  }

  async call(kind, fields) {
    const answer = await post(kind, { episode: this.name, sequence: ++this.sequence, ...fields });
    if (answer.status !== 404 || answer.field !== "episode") return checked(answer);
    // The server has lost this episode, so what is left of it goes on under a new name.
    return kind === "end" ? {} : (await this.start(true)).call(kind, fields);
  }
}

// The cart and pole of Barto, Sutton and Anderson (1983), with the constants of Gymnasium's CartPole-v1.
function advance([x, speed, angle, spin], action) {
  const [gravity, poleMass, mass, halfLength, tick] = [9.8, 0.1, 1.1, 0.5, 0.02];
  const [sin, cos] = [Math.sin(angle), Math.cos(angle)];
  const push = ((action ? 10 : -10) + poleMass * halfLength * spin ** 2 * sin) / mass;
  const turn = (gravity * sin - cos * push) / (halfLength * (4 / 3 - (poleMass * cos ** 2) / mass));
  const acceleration = push - (poleMass * halfLength * turn * cos) / mass;
  return [x + tick * speed, speed + tick * acceleration, angle + tick * spin, spin + tick * turn];
}

for (let number = 1; number <= episodes; number++) {
  const episode = await new Episode().start();
  let observation = Array.from({ length: 4 }, () => 0.1 * Math.random() - 0.05);
  let [steps, fallen] = [0, false];
  while (!fallen && steps < 500) {
    const { action } = await episode.call("act", { observation, reward: steps ? 1 : 0 });
    observation = advance(observation, action);
    fallen = Math.abs(observation[0]) > 2.4 || Math.abs(observation[2]) > (12 * Math.PI) / 180;
    steps++;
  }
  await episode.call("end", { observation, reward: 1, truncated: !fallen });
  console.log(`episode ${number} lasted ${steps} steps`);
}
