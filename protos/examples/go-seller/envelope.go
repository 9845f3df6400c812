package main

import (
	"bytes"
	"crypto/ed25519"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

const (
	headerPrefix   = "peer.v1.Header:"
	requestIDBytes = 16
	maxRecordBytes = 16 << 10
	maxQuotedBytes = 3 << 20
	maxSkew        = 300 * time.Second
)

var keptInLedger = map[string]bool{"peer.v1.PriceOffer": true, "peer.v1.Contract": true, "peer.v1.Settlement": true}

// refusal is an error that the caller is told of, under signature.
type refusal struct {
	reason pb.Reason
	status codes.Code
	detail string
}

func (r *refusal) Error() string { return r.detail }

var (
	errUntrusted = &refusal{pb.Reason_REASON_UNTRUSTED, codes.PermissionDenied, "your card is not trusted here"}
	errMalformed = &refusal{pb.Reason_REASON_MALFORMED, codes.InvalidArgument, "the message does not parse, or a field is out of range"}
	errVersion   = &refusal{pb.Reason_REASON_UNSUPPORTED_VERSION, codes.Unimplemented, "only version 1 is spoken here"}
	errSender    = &refusal{pb.Reason_REASON_WRONG_SENDER, codes.Unauthenticated, "the message names another sender"}
	errAltered   = &refusal{pb.Reason_REASON_ALTERED, codes.Unauthenticated, "the message is not the one that was signed"}
	errRecipient = &refusal{pb.Reason_REASON_WRONG_RECIPIENT, codes.PermissionDenied, "the message is meant for another peer"}
	errType      = &refusal{pb.Reason_REASON_WRONG_TYPE, codes.InvalidArgument, "this call takes another type of message"}
	errTooLarge  = &refusal{pb.Reason_REASON_TOO_LARGE, codes.ResourceExhausted, "this message may have at most 16 KiB, besides what it quotes"}
	errStale     = &refusal{pb.Reason_REASON_STALE, codes.FailedPrecondition, "our clocks are over 300 s apart"}
	errReused    = &refusal{pb.Reason_REASON_REQUEST_ID_REUSED, codes.AlreadyExists, "this request id was used for another message"}
	errReplayed  = &refusal{pb.Reason_REASON_REPLAYED, codes.AlreadyExists, "this message came before; sign a retry anew"}
	errInternal  = &refusal{pb.Reason_REASON_INTERNAL, codes.Internal, "the seller failed; try again later"}
)

func prefixed(prefix string, content []byte) []byte {
	return append([]byte(prefix), content...)
}

func typeOf(message proto.Message) string {
	return string(message.ProtoReflect().Descriptor().FullName())
}

// marshal fails only on text that is not UTF-8, and all text here is checked as it comes in.
func marshal(message proto.Message) []byte {
	content, err := proto.Marshal(message)
	if err != nil {
		panic(err)
	}
	return content
}

// reread parses bytes that were checked before they were stored.
func reread[T proto.Message](content []byte, message T) T {
	if err := proto.Unmarshal(content, message); err != nil {
		panic(err)
	}
	return message
}

// fits lets only a contract's commitment or a settlement's proof take a message past 16 KiB.
func fits(signed *pb.Signed, body proto.Message) bool {
	size := proto.Size(signed)
	if size <= maxRecordBytes+maxQuotedBytes && proto.Unmarshal(signed.Body, body) == nil {
		switch quoting := body.(type) {
		case *pb.Contract:
			size -= len(quoting.Commitment.GetBody())
		case *pb.Settlement:
			for _, quoted := range quoting.Proof {
				size -= len(quoted.Body)
			}
		}
	}
	return size <= maxRecordBytes
}

func (self *identity) sign(message proto.Message, recipient string, requestID, requestDigest []byte, now time.Time) *pb.Signed {
	body := marshal(message)
	header := marshal(&pb.Header{
		Version:       1,
		Type:          typeOf(message),
		Sender:        self.id(),
		Recipient:     recipient,
		SentAt:        now.UnixMicro(),
		RequestId:     requestID,
		BodyDigest:    digest(body),
		RequestDigest: requestDigest,
	})
	return &pb.Signed{Header: header, Body: body, Signature: ed25519.Sign(self.Key, prefixed(headerPrefix, header))}
}

// verify makes checks 2 to 9 of the protocol, and fills in header and body as it goes.
func verify(signed *pb.Signed, sender *card, recipient string, now time.Time, header *pb.Header, body proto.Message) error {
	switch {
	case proto.Unmarshal(signed.Header, header) != nil:
		return errMalformed
	case header.Version != 1:
		return errVersion
	case header.Sender != sender.id:
		return errSender
	case !ed25519.Verify(sender.Key, prefixed(headerPrefix, signed.Header), signed.Signature),
		!bytes.Equal(header.BodyDigest, digest(signed.Body)):
		return errAltered
	case header.Recipient != recipient:
		return errRecipient
	case header.Type != typeOf(body):
		return errType
	case len(header.RequestId) != requestIDBytes:
		return errMalformed
	case keptInLedger[header.Type] && !fits(signed, body):
		return errTooLarge
	case proto.Unmarshal(signed.Body, body) != nil:
		return errMalformed
	case header.SentAt < now.Add(-maxSkew).UnixMicro(), header.SentAt > now.Add(maxSkew).UnixMicro():
		return errStale
	}
	return nil
}
