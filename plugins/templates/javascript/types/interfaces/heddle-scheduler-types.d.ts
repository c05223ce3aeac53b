declare module 'heddle:scheduler/types@0.1.0' {
  /**
   * Milliseconds since 1970 on the scheduler's clock. It never goes backwards, across restarts
   * too, and a step of the wall clock does not move it.
   */
  export type Instant = bigint;
  export type Millis = bigint;
  export type NodeId = number;
  /**
   * Rises with each submission.
   */
  export type JobId = bigint;
  /**
   * Sorts by job, then by the stage's position in it.
   */
  export type AskId = bigint;
  export type AttemptId = bigint;
  /**
   * Asks of one shape have the same resources, constraints, preferences and gang size, so if one
   * of them finds no room, neither will the others.
   */
  export type ShapeId = bigint;
  /**
   * Asks of one account are under the same limits, so if one of them is over a limit, so are the
   * others of its shape. Account 0 has no limits.
   */
  export type AccountId = bigint;
  export type Labels = Array<[string, string]>;
  /**
   * Whole numbers throughout, so that shares add up exactly.
   */
  export interface Resources {
    cpuMillis: bigint,
    memoryMib: bigint,
    gpuMillis: bigint,
    /**
     * Site-defined countable resources; usually empty.
     */
    other: Array<[string, bigint]>,
  }
  export interface Node {
    id: NodeId,
    name: string,
    rack: string,
    labels: Labels,
    capacity: Resources,
  }
  /**
   * # Variants
   * 
   * ## `"fifo"`
   * 
   * ## `"fair"`
   * 
   * ## `"drf"`
   * 
   * ## `"deadline"`
   */
  export type Order = "fifo" | "fair" | "drf" | "deadline";
  /**
   * Amounts are for the nodes that are ready now, and count all that is below the queue.
   */
  export interface Queue {
    /**
     * Its parent's name, a dot and its own. The queues just below `root` leave that out.
     */
    name: string,
    parent?: string,
    guarantee: Resources,
    /**
     * The part of the guarantee that was stated. The rest follows from the weight.
     */
    minimum: Resources,
    /**
     * The host enforces these two.
     */
    maximum: Resources,
    userMaximum: Resources,
    weight: number,
    order?: Order,
    minUserPercent: number,
    userWeights: Array<[string, number]>,
    /**
     * Whether its jobs may `make-room`.
     */
    preempt: boolean,
    labels: Labels,
  }
  export interface Job {
    id: JobId,
    user: string,
    groups: Array<string>,
    queue: string,
    /**
     * Higher is more urgent.
     */
    priority: number,
    submitted: Instant,
    deadline?: Instant,
    /**
     * The deadline is to be promised. While it is, the job's tasks show as blocked.
     */
    hard: boolean,
    labels: Labels,
  }
  /**
   * Identical tasks of one job: a stage or an array.
   */
  export interface Ask {
    id: AskId,
    job: JobId,
    shape: ShapeId,
    account: AccountId,
    /**
     * Its account once its job has begun, since limits on running jobs then let it through.
     */
    accountOnceBegun: AccountId,
    each: Resources,
    priority: number,
    /**
     * Unfinished stages of the job that must succeed first.
     */
    after: BigUint64Array,
    waitingSince: Instant,
    /**
     * Tasks that wait only for room.
     */
    pending: number,
    /**
     * Tasks that wait for earlier work, or for a node that is large enough to join.
     */
    blocked: number,
    /**
     * Tasks that `make-room` has found room for. The host starts them.
     */
    promised: number,
    running: number,
    /**
     * Second attempts at running tasks.
     */
    copies: number,
    /**
     * How many attempts of both kinds have been told to stop.
     */
    stopping: number,
    finished: number,
    gang: boolean,
    /**
     * Its owner allows preemption.
     */
    preemptible: boolean,
    /**
     * Its owner allows copies.
     */
    speculative: boolean,
    timeLimit?: Millis,
    /**
     * The mean of its successful tasks, or else the submitter's estimate.
     */
    expectedDuration?: Millis,
  }
  export interface Attempt {
    id: AttemptId,
    ask: AskId,
    /**
     * Its task's index. A copy has the same as its original.
     */
    task: number,
    node: NodeId,
    started: Instant,
    copy: boolean,
  }
  /**
   * What a task last said of itself, from 0 to 1. It comes at most twice a second.
   */
  export interface Progress {
    attempt: AttemptId,
    done: number,
    at: Instant,
  }
  /**
   * How fast a node's latest speculative tasks ran, against the others of their stages.
   * 0 is the usual speed, and -0.69 half of it. The host forgets this when it restarts.
   */
  export interface Pace {
    node: NodeId,
    logSpeed: number,
    samples: number,
  }
  /**
   * `superseded` is for the loser of a race with a copy.
   * # Variants
   * 
   * ## `"succeeded"`
   * 
   * ## `"failed"`
   * 
   * ## `"timed-out"`
   * 
   * ## `"lost"`
   * 
   * ## `"preempted"`
   * 
   * ## `"superseded"`
   * 
   * ## `"cancelled"`
   */
  export type Outcome = "succeeded" | "failed" | "timed-out" | "lost" | "preempted" | "superseded" | "cancelled";
  export interface Ending {
    attempt: AttemptId,
    ask: AskId,
    outcome: Outcome,
  }
  /**
   * What a user's ended attempts consumed in a queue during one hour. It replaces any earlier
   * total for the same three. The host keeps 28 days.
   */
  export interface Usage {
    user: string,
    queue: string,
    since: Instant,
    until: Instant,
    cpuSeconds: number,
    memoryMibSeconds: number,
    gpuSeconds: number,
  }
  /**
   * How long the tasks of a finished stage took. The host keeps each user's last 32.
   */
  export interface Run {
    user: string,
    tasks: number,
    cpuMillis: bigint,
    gpuMillis: bigint,
    timeLimit?: Millis,
    took: Millis,
    ended: Instant,
  }
  /**
   * A queue comes before its children and its jobs, a job before its asks, and an ask before its
   * attempts. Removals go the other way. When the tree is replaced, every job and ask comes again.
   */
  export type Event = EventNodeChanged | EventNodeRemoved | EventQueueChanged | EventQueueRemoved | EventLimitEased | EventJobChanged | EventJobRemoved | EventAskChanged | EventAskRemoved | EventAttemptRunning | EventAttemptEnded | EventProgressed | EventNodePaced | EventUsed | EventRan;
  /**
   * The node is ready for work.
   */
  export interface EventNodeChanged {
    tag: 'node-changed',
    val: Node,
  }
  /**
   * The node takes no work for now. Its attempts may still be running.
   */
  export interface EventNodeRemoved {
    tag: 'node-removed',
    val: NodeId,
  }
  export interface EventQueueChanged {
    tag: 'queue-changed',
    val: Queue,
  }
  export interface EventQueueRemoved {
    tag: 'queue-removed',
    val: string,
  }
  /**
   * Asks of this account, which were refused as `over-limit`, are worth trying again.
   */
  export interface EventLimitEased {
    tag: 'limit-eased',
    val: AccountId,
  }
  export interface EventJobChanged {
    tag: 'job-changed',
    val: Job,
  }
  export interface EventJobRemoved {
    tag: 'job-removed',
    val: JobId,
  }
  export interface EventAskChanged {
    tag: 'ask-changed',
    val: Ask,
  }
  export interface EventAskRemoved {
    tag: 'ask-removed',
    val: AskId,
  }
  export interface EventAttemptRunning {
    tag: 'attempt-running',
    val: Attempt,
  }
  export interface EventAttemptEnded {
    tag: 'attempt-ended',
    val: Ending,
  }
  export interface EventProgressed {
    tag: 'progressed',
    val: Progress,
  }
  export interface EventNodePaced {
    tag: 'node-paced',
    val: Pace,
  }
  export interface EventUsed {
    tag: 'used',
    val: Usage,
  }
  export interface EventRan {
    tag: 'ran',
    val: Run,
  }
  /**
   * The events that a policy wants besides those about asks and limits. The rest then cost it nothing.
   */
  export interface Topics {
    nodes?: boolean,
    queues?: boolean,
    jobs?: boolean,
    attempts?: boolean,
    progress?: boolean,
    usage?: boolean,
    runs?: boolean,
  }
  /**
   * An `add-on` can run after another policy. With `hard-deadlines`, `admit` is called.
   */
  export interface Abilities {
    addOn?: boolean,
    hardDeadlines?: boolean,
  }
  export interface Setting {
    name: string,
    "default": string,
    help: string,
  }
  export interface Manifest {
    name: string,
    /**
     * One sentence for `heddle policy list`.
     */
    summary: string,
    settings: Array<Setting>,
    topics: Topics,
    abilities: Abilities,
  }
  export interface Rejection {
    reason: string,
    /**
     * The earliest deadline that would be accepted, if any would.
     */
    earliestDeadline?: Instant,
  }
}
