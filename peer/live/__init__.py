"""The live market: new rows as they come, and a forecast at every tick."""

LIVE_SERVICE = "peer.v1.LiveService"
FEED_SERVICE = "peer.v1.FeedService"
LEARNER_SERVICE = "peer.v1.LearnerService"
